# Worker processes on this machine, listening on loopback alone.
kind: workstation
scratch_dir: .
workers: 2
threads: 1 # of each worker
memory: 2GB # of each worker
