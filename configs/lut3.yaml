# The default: 3.375 bits a weight.
format: lut3
