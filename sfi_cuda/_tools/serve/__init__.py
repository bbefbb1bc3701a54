"""`sfi-cuda serve`: one model behind the OpenAI API."""
