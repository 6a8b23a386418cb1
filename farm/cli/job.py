"""What a cluster runs for `farm submit --detach`. Users do not call it."""

import json
import sys

from farm.api.detached import RESULT_MARK, carry_out
from farm.cli.command import interruptible
from farm.cli.display import showing_progress
from farm.errors import FarmError

if __name__ == "__main__":
    try:
        with interruptible(), showing_progress() as progress:
            result = carry_out(json.loads(sys.argv[1]), progress)
    except FarmError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit("Stopped.")
    print(RESULT_MARK + json.dumps(result.to_json()), flush=True)
    sys.exit(0 if result.ok else 1)
