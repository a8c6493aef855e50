#!/usr/bin/env bash
# Trains SmolLM2 on a text in FP8, exports it, and generates from the export. See docs/pretrained.md.
#   examples/smollm2_to_server.sh TEXT FOLDER [key=value ...]
set -euo pipefail
if (($# < 2)); then
    echo "usage: $0 TEXT FOLDER [key=value ...]" >&2
    exit 2
fi
python=${PYTHON:-python3} text=$1 folder=$2
shift 2

"$python" -m distfp8 train "$(dirname "$0")/../configs/train/smollm2.yaml" \
    data.path="$text" out_dir="$folder/run" "$@"
"$python" -m distfp8 export "$folder/run" "$folder/export" --format compressed-tensors

# From here on, nothing of distfp8 is needed.
"$python" - "$folder/export" <<'PYTHON'
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
chat = [{"role": "user", "content": "What is a Python generator?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
answer = model.generate(**prompt, max_new_tokens=32, do_sample=False)[0, prompt["input_ids"].shape[1] :]
print(tokenizer.decode(answer, skip_special_tokens=True))
PYTHON
