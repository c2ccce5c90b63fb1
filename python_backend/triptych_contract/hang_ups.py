"""How a stage learns that an HTTP caller has hung up, which Triton does not tell it.

The front gives each request a ticket, as a request parameter. When the caller leaves, the front
makes an empty file of that name in a folder that every stage watches. A request to the model could
not carry the news, since Triton might hand it to another of the model's instances.
"""

TICKET_PARAMETER = "triptych_ticket"
# `serve` names the folder to the stages in this variable.
HANG_UPS_VARIABLE = "TRIPTYCH_HANG_UPS"
