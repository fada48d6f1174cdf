"""From the trace that `run.trace_step` writes: the share of the step in which the card was busy, and with what.

python bench/profile_summary.py RUN_DIR/trace.json
"""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

ON_THE_CARD = ("kernel", "gpu_memcpy", "gpu_memset")
KERNELS_SHOWN = 40


def summarise(path: Path) -> dict[str, Any]:
    events = json.loads(path.read_bytes())["traceEvents"]
    [step] = [event for event in events if (event.get("cat"), event.get("name")) == ("user_annotation", "step")]
    busy, end, microseconds = 0, 0, Counter()
    for event in sorted((event for event in events if event.get("cat") in ON_THE_CARD), key=lambda event: event["ts"]):
        begin, end = max(event["ts"], end), max(event["ts"] + event["dur"], end)  # streams can overlap
        busy += end - begin
        microseconds[event["name"][:100]] += event["dur"]
    largest = {name: round(total / 1e6, 3) for name, total in microseconds.most_common(KERNELS_SHOWN)}
    return {"traced_seconds": round(step["dur"] / 1e6, 3), "busy": round(busy / step["dur"], 3), "kernels": largest}


def main() -> None:
    print(json.dumps(summarise(Path(sys.argv[1])), indent=2))


if __name__ == "__main__":
    main()
