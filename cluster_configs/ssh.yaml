# The scheduler runs here, and one worker on each host, started by `ssh`.
kind: ssh
scratch_dir: . # every host must mount it at the same path
scheduler_host: null # how the hosts reach this machine; null is its host name
hosts: # as `ssh` takes them; they must let you in without a prompt
  - node1
  - node2
ssh_options: [] # such as [-p, "2222"]; ~/.ssh/config applies too
python: null # the hosts' interpreter, with lakm_scale installed; null is the path of this one
threads: 4 # of each worker
memory: 5GB # of each worker
