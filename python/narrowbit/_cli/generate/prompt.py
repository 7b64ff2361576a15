"""What text and pictures both need of PROMPT."""


def check_prompt(prompt: str) -> None:
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise ValueError("PROMPT is not valid UTF-8; check the terminal's encoding") from None
    if not prompt:
        raise ValueError("PROMPT is empty")
