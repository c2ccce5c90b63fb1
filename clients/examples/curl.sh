#!/bin/sh
# Triton's own routes, then the OpenAI-compatible ones, against `triptych serve starter`.
#   sh curl.sh PICTURE [HOST:HTTP_PORT] [HOST:API_PORT]
set -eu
picture=$1 triton=${2:-localhost:8000} api=${3:-localhost:9000}
post() {
  curl --silent --show-error --fail-with-body -H 'Content-Type: application/json' \
    -H "Authorization: Bearer ${TRIPTYCH_API_KEY:-none}" "$@"
  echo
}

post "$triton/v2/models/starter/generate" -d '{"text_input": "Once upon a time", "max_tokens": 20}'
post "$triton/v2/models/starter/generate_stream" -d '{"text_input": "Once upon", "max_tokens": 3, "stream": true}'
# A picture is too long for an argument, so it goes through standard input.
{ printf '{"image": "'; base64 <"$picture" | tr -d '\n'; printf '"}'; } |
  post "$triton/v2/models/starter/generate" -d @-

post "$api/v1/completions" -d '{"model": "starter", "prompt": "Once upon a time", "temperature": 0}'
post "$api/rerank" -d '{"model": "starter", "query": "a pet", "documents": ["a tax form", "a dog"],
  "score_method": "cosine"}'
