"""Keeps a lane's large buffers where they lie in the batch, while its code reads and writes parts of them."""
