"""`softwarp sweep` compares softwarp with its performance targets on shapes, views and options it was not tuned for."""
