"""The one HTTP client. Its request comes on standard input, so that no process list shows the key."""

import http.client
import json
import sys
import time
from typing import Any


def ask(request: Any) -> Any:
    connection = http.client.HTTPConnection(sys.argv[1], timeout=request["timeout"])
    try:
        body = request["body"] and request["body"].encode()
        connection.request("POST" if body else "GET", request["path"], body, request["headers"])
        reply = connection.getresponse()
        return {"status": reply.status, "body": reply.read().decode(errors="replace")}
    except (OSError, http.client.HTTPException) as error:
        return {"timed_out": "timed out" in str(error)}
    finally:
        connection.close()


if __name__ == "__main__":
    wanted = json.load(sys.stdin)
    end = time.monotonic() + wanted["patience"]
    answer = ask(wanted)
    while answer.get("status") != 200 and time.monotonic() < end:
        time.sleep(0.1)
        answer = ask(wanted)
    print(json.dumps(answer))
