"""serving.py's HTTP handlers, on mosec."""

import subprocess
import sys

import http_load
import measure
import mosec


class Hello(mosec.Worker):
    def deserialize(self, data):
        return data

    def serialize(self, data):
        return data

    def forward(self, data):
        return b"hello"


class Echo(Hello):
    def forward(self, data):
        return data


def serve():
    server = mosec.Server()
    server.register_runtime({"/hello": [mosec.Runtime(Hello)], "/echo": [mosec.Runtime(Echo)]})
    server.run()


def load():
    port = http_load.free_port()
    options = ["--address=127.0.0.1", f"--port={port}", "--log-level=error", "--timeout=60000"]
    with subprocess.Popen([sys.executable, __file__, *options]) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            assert http_load.post_when_up(f"{url}/hello") == b"hello"
            first_reply_s = measure.since_launch_s()
            figures = http_load.overhead(f"{url}/hello", f"{url}/echo")
        finally:
            server.terminate()
    measure.report(**figures, first_reply_s=first_reply_s)


if __name__ == "__main__":
    # mosec reads its options from the command line, and wants the main thread and its signals.
    serve() if sys.argv[1:] else load()
