"""CmdStan on posteriordb's own programs. The variable CMDSTAN names the folder that holds its makefile."""
