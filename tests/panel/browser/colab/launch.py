import sys
import threading

from google.colab._shell import Shell
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from traitlets import Type


class Kernel(IPythonKernel):
    shell_class = Type(Shell)

    def start(self):
        send = self.session.send

        def send_unless_comm_from_thread(stream, kind, *arguments, **keywords):
            if kind != "comm_msg" or threading.current_thread() is threading.main_thread():
                return send(stream, kind, *arguments, **keywords)

        self.session.send = send_unless_comm_from_thread
        super().start()


if __name__ == "__main__":
    IPKernelApp.launch_instance(sys.argv[1:], kernel_class=Kernel)
