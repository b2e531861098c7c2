# 4.125 bits a weight, in the groups that most inference engines expect.
format: int4
group_size: 128
