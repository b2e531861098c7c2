"""Run text through a model a block at a time, and gather what the algorithms need to know about each layer."""
