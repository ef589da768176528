# The scheduler runs here, and dask-jobqueue submits the workers as batch jobs.
kind: slurm
scratch_dir: . # every node must mount it at the same path
scheduler_host: null # how the nodes reach this machine; null is its host name
jobs: 4
job: # any argument of dask_jobqueue's SLURMJob
  job_name: lakm
  queue: null # the partition
  account: null
  cores: 8
  processes: 2
  memory: 10GB
  walltime: "02:00:00" # in quotes, or YAML makes a number of it; a job that reaches it is replaced
  log_directory: slurm-logs
  job_script_prologue: [] # such as ["module load python"]
