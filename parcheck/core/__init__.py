"""What the stages of a verification hand each other. It is plain data, and two protocols."""
