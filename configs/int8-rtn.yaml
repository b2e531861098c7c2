# Half the size of bf16, in seconds and without data.
format: int8
method: rtn
