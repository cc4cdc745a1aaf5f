"""One unary call of a client, as the handlers of the methods see it."""

from dataclasses import dataclass

from google.protobuf.message import Message

from vecpact.proxy.caller import Caller
from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.gateway import Gateway
from vecpact.proxy.grpc import messages
from vecpact.proxy.grpc.upstream import CallOptions, GrpcUpstream


@dataclass(frozen=True)
class UnaryCall:
    """A request, and the means to check and forward it.

    Attributes:
        gateway: The rules that the request must satisfy.
        upstream: The channel to Qdrant.
        caller: The client's credentials and declared contract.
        options: What the call to Qdrant inherits from this one.
        request_data: The serialized request as the client sent it.
    """

    gateway: Gateway
    upstream: GrpcUpstream
    caller: Caller
    options: CallOptions
    request_data: bytes

    def parse_request(self) -> Message:
        """Return a new message with the content of the request."""
        return messages.parse_request(self.options.method, self.request_data)

    def parse_response(self, response_data: bytes) -> Message:
        """Parse Qdrant's response to this call."""
        return messages.parse_response(self.options.method, response_data)

    async def read_view(self, collection_name: str, *, fresh: bool = False) -> CollectionView:
        """Read a collection's state with the client's credentials."""
        return await self.gateway.read_view(self.caller, collection_name, fresh=fresh)

    async def forward_message(self, request: Message) -> bytes:
        """Send the checked form of the request to Qdrant, and return the serialized response."""
        return await self.upstream.send_request(self.options, request.SerializeToString())

    async def forward_unchanged(self) -> bytes:
        """Send the request to Qdrant byte for byte, and return the serialized response."""
        return await self.upstream.send_request(self.options, self.request_data)
