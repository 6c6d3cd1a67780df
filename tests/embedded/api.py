import base64
import http.client
import json
from urllib.parse import urlsplit


class Api:
    def __init__(self, url, login="guest:guest"):
        self.address = urlsplit(url).netloc
        self.headers = {"Content-Type": "application/json"}
        if login:
            self.headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"

    def ask(self, method, path, body=None):
        """The status and the decoded answer."""
        connection = http.client.HTTPConnection(self.address, timeout=30)
        try:
            content = None if body is None else json.dumps(body)
            connection.request(method, f"/api/{path}", content, self.headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read() or "null")
        finally:
            connection.close()

    def ok(self, method, path, body=None):
        status, answer = self.ask(method, path, body)
        assert status < 300, (path, status, answer)
        return answer
