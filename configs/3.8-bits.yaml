# lut3, and nvfp4 or int8 for the layers that measure as most sensitive, at 3.8 bits a weight in all.
format: lut3
bits: 3.8
upgrades: [nvfp4, int8]
