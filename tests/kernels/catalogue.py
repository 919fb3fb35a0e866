"""Commands that between them hold each op, dtype, bias form and activation."""

MM = "mm"
ROW = "addmm --bias row"
COLUMN = "addmm --bias column"
FULL = "addmm --bias full --dtype fp16 --no-backward"
FP32 = "addmm --dtype fp32"
BMM = "bmm --dtype fp16"
BADDBMM = "baddbmm --dtype any"
LINEAR = "linear"
LINEAR_GELU = "linear --activation gelu_tanh"
MUL_RELU = "mul_relu"
SWIGLU = "swiglu"
CAPPED = (
    'linear --name capped --epilogue "cap * tanh(x / cap) + skip" '
    "--input cap:scalar --input skip:full"
)
GATE = (
    'pointwise --dtype any --name gate --epilogue "sigmoid(x * scale) * y" '
    "--input scale:column --input y:full"
)

EVERY = [MM, ROW, COLUMN, FULL, FP32, BMM, BADDBMM, LINEAR, LINEAR_GELU, MUL_RELU, SWIGLU, CAPPED]
TRAINABLE = [command for command in EVERY if command != FULL]

# Each activation meets each dtype and each bias form, with and without a batch.
ACTIVATED = [
    "addmm --bias row --dtype bf16 --activation relu",
    "baddbmm --bias full --dtype fp16 --activation relu",
    "linear --dtype fp32 --activation relu",
    "baddbmm --bias row --dtype fp16 --activation gelu",
    "addmm --bias full --dtype fp32 --activation gelu",
    "linear --dtype bf16 --activation gelu",
    "addmm --bias row --dtype fp32 --activation gelu_tanh",
    "baddbmm --bias full --dtype fp16 --activation gelu_tanh",  # LINEAR_GELU is the third.
    "baddbmm --bias row --dtype fp32 --activation silu",
    "addmm --bias full --dtype bf16 --activation silu",
    "linear --dtype fp16 --activation silu",
    "linear --dtype bf16 --activation relu_squared",
    "swiglu --dtype fp32 --activation relu_squared",
    "mm --dtype fp16 --activation gelu",
    "bmm --dtype bf16 --activation silu",
    "swiglu --dtype bf16 --activation gelu_tanh",
    "swiglu --dtype fp16 --activation gelu",
    "swiglu --dtype fp32 --activation relu",
]
