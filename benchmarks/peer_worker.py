"""The entry point of the process that `peer_environment.measure_peer` starts: peer_worker.py REQUEST RESULT"""

import pickle
import sys
import warnings
from pathlib import Path

from timing import measure_call


def main() -> None:
    request_path, result_path = map(Path, sys.argv[1:])
    warnings.simplefilter("ignore")
    function, arguments, warm_up = pickle.loads(request_path.read_bytes())
    result_path.write_bytes(pickle.dumps(measure_call(function, arguments, warm_up)))


if __name__ == "__main__":
    main()
