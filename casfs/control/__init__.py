"""The daemon's control socket: its requests and replies, the client and the server."""
