"""Publishing and consuming direct, through a TCP relay and through riprap."""
