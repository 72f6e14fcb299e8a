"""Lists the routes of OpenAI's API, with the two that vLLM adds for tokens."""

from starlette.routing import Route

from mlxserve.server.monitoring.status import list_models, retrieve_model
from mlxserve.server.openai.chat import chat_completions
from mlxserve.server.openai.completions import completions
from mlxserve.server.openai.embeddings import embeddings
from mlxserve.server.openai.tokens import detokenize, tokenize
from mlxserve.server.openai.writer import openai_error_body
from mlxserve.server.pipeline import Api

OPENAI_API = Api(
    [
        Route("/v1/chat/completions", chat_completions, methods=["POST"]),
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/embeddings", embeddings, methods=["POST"]),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", retrieve_model),
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/detokenize", detokenize, methods=["POST"]),
    ],
    openai_error_body,
)
