"""Prompts whose answers repeat them more or less, for the demo and the benchmarks. The texts are made up."""

from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_CODE = """def summarise_orders(orders, discount):
    totals = {}
    for order in orders:
        customer = order["customer"].strip().lower()
        amount = order["quantity"] * order["unit_price"]
        if order["quantity"] >= 10:
            amount = amount * (1 - discount)
        totals[customer] = totals.get(customer, 0) + amount
    largest = max(totals, key=totals.get)
    average = sum(totals.values()) / len(totals)
    return {"largest": largest, "average": round(average, 2), "customers": len(totals)}
"""
_TEXT = (
    "The lighthouse on the northern cape was built after three cargo ships ran aground there in a single winter. Its "
    "tower is made of granite blocks that were cut on the mainland and carried over in flat boats during the summer. "
    "The first lamp burned whale oil, and the keepers had to carry the fuel up two hundred steps every evening. A "
    "clockwork motor turned the lens, and it had to be wound by hand every four hours through the night. When the "
    "island got electricity, the keepers were replaced by an automatic lamp and a radio beacon. Today the keepers' "
    "cottage is a small museum, which opens from May to September and is reached by a ferry from the harbour."
)
TASKS = {
    "rewriting code": f"```python\n{_CODE}```\n\nRewrite this function, and rename the variable totals to sums.",
    "answering from a text": f"{_TEXT}\n\nAccording to the text, what did the keepers have to do? Quote the text.",
    "summarising": f"{_TEXT}\n\nSummarise this text.",
    "a story": "Write a short story about a robot that learns to paint.",
    "an explanation": "Explain why the sky is blue and why sunsets are red.",
    "numbers": "List the squares of the numbers from 1 to 40, separated by commas.",  # much recurs, and little follows
}


def inputs_for(tokenizer: Any, prompt: str) -> Any:
    if not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt")
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
