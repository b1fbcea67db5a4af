"""Index for collections larger than one machine's memory: one Redis Cluster vector set per sub-node."""
