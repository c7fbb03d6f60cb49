"""The shared tier, in Valkey or Redis."""
