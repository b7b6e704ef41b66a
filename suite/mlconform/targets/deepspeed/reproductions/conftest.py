import deepspeed

# Each machine's first rank would compile this all-reduce, in whose place Gloo's is used.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
