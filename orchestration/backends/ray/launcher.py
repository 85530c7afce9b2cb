"""Stands in for a Python process that the fork server runs. Run as a script, and kept light to start fast."""

import marshal
import os
import socket
import sys

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as server:
        if server.connect_ex(sys.argv[1]):  # the server has gone
            os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(marshal.dumps((sys.argv[2:], dict(os.environ), os.getcwd())))
        server.shutdown(socket.SHUT_WR)
        server.recv(1)  # returns when the process has ended
