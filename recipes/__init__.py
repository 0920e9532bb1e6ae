"""Lightning recipes and the command-line programs. Only the programs are public."""
