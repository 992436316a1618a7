"""A robot's program, for Python 3.8. It calls a simulator through stdin and stdout."""

import base64
import json
import sys

from adageo_client import Client, drive


def call_simulator(*request):
    print(json.dumps(request), flush=True)
    return json.loads(input())


client = Client(sys.argv[1], timeout=60)
client.wait_until_ready()
while True:
    last_step = drive(
        client,
        call_simulator("instruction", sys.version_info[:2]),
        camera=lambda: base64.b64decode(call_simulator("camera")),
        move=lambda forward_m, turn_left_deg: call_simulator("move", forward_m, turn_left_deg),
        stop=lambda: call_simulator("stop"),
        hfov=client.info()["camera"]["hfov"],
        max_unchanged_frames=None,  # as in evaluation, an agent may keep walking into a wall
    )
    call_simulator("done", last_step.forced_stop)
