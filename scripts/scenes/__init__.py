"""The demo: the same trouble, met direct and through riprap."""
