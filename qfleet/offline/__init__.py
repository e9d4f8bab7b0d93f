"""Tables of transitions: collecting one, and fitting Q to one."""
