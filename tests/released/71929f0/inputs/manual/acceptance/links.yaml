# links.yaml
kind: collective
op: sendrecv
size: 1MiB
pairs: hosts
