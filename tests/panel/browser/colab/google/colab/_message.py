from itertools import count

from IPython import get_ipython

_ids = count(1)


def send_request(request_type, request_body, parent=None, expect_reply=True):
    kernel = get_ipython().kernel
    metadata = {"colab_request_type": request_type, **({"colab_msg_id": next(_ids)} if expect_reply else {})}
    kernel.session.send(kernel.iopub_socket, "colab_request", {"request": request_body}, parent, metadata=metadata)
    return metadata.get("colab_msg_id")
