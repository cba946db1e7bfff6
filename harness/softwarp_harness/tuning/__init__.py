"""`softwarp tune` times candidate layouts on the GPU, and writes the winners to the user's policy."""
