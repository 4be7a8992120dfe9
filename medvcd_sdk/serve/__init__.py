"""An HTTP server that speaks OpenAI's chat protocol. It needs the `serve` extra."""
