"""The `brainsieve` command."""
