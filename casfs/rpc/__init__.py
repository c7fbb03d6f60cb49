"""gRPC as containerd and the kubelet speak it: the messages, and a server on a Unix socket."""
