"""TLS proxies in front of the real server, which want a header and can play a full queue."""

import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc

FULL = "overloaded: the queue is full"


@dataclass
class State:
    url: str = ""
    refusals: int = 0

    def refuses(self):
        refuses, self.refusals = self.refusals > 0, max(0, self.refusals - 1)
        return refuses


def certificate(folder):
    files = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), *names, "-out", files[0], "-keyout", files[1]], check=True)
    return files


@contextmanager
def grpc_proxy(server, cert, key):
    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            def relay(requests, context):
                if ("x-token", "yes") not in details.invocation_metadata:
                    context.abort(grpc.StatusCode.UNAUTHENTICATED, "no token")
                if state.refuses():
                    context.abort(grpc.StatusCode.UNAVAILABLE, FULL)
                yield from channel.stream_stream(details.method)(iter([next(requests)]))

            return grpc.stream_stream_rpc_method_handler(relay)

    pair, proxy = (
        (key.read_bytes(), cert.read_bytes()),
        grpc.server(ThreadPoolExecutor(2), [Handler()]),
    )
    port = proxy.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair], pair[1], True))
    state = State(f"127.0.0.1:{port}")
    with grpc.insecure_channel(server.url, [("grpc.enable_http_proxy", 0)]) as channel:
        proxy.start()
        try:
            yield state
        finally:
            proxy.stop(None)


@contextmanager
def http_proxy(server, cert, key):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.headers["X-Token"] != "yes":
                return self.answer(401, b"no token")
            if state.refuses():
                return self.answer(503, f'{{"error": "{FULL}"}}'.encode())
            with server.connect() as connection:
                connection.request("POST", self.path, body, dict(self.headers))
                response = connection.getresponse()
                ours = [
                    one
                    for one in response.getheaders()
                    if one[0].title().startswith(("Inference", "Content-Type"))
                ]
                return self.answer(response.status, response.read(), ours)

        def answer(self, status, body, headers=()):
            self.send_response(status)
            for header in (*headers, ("Content-Length", len(body))):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    context.load_cert_chain(cert, key)
    context.verify_mode = ssl.CERT_REQUIRED
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
        state = State(f"https://127.0.0.1:{proxy.server_port}")
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield state
        finally:
            proxy.shutdown()
