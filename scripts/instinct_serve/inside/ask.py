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


def ask_patiently(request: Any) -> Any:
    end = time.monotonic() + request["patience"]
    answer = ask(request)
    while answer.get("status") != 200 and time.monotonic() < end:
        time.sleep(0.1)
        answer = ask(request)
    return answer


def ask_together(requests: Any) -> Any:
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(ask, requests))


if __name__ == "__main__":
    wanted = json.load(sys.stdin)
    print(json.dumps(ask_together(wanted) if len(wanted) > 1 else [ask_patiently(wanted[0])]))
