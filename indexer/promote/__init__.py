"""Giving a stored image another name, in its own store or in another one."""
