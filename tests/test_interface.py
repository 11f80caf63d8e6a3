"""What programs are written against. Add to these lists, and never take from them."""

import inspect
import re
from operator import attrgetter

import pytest

import rushlight
from rushlight.cli.parser import make_parser
from tests.models import notebook

PYTHON = """
compile(source, args=(), kwargs=None, *, target='host', name=None, kernels=(), weights=None,
    weight_dtype='float32', delegate=None, vela=None, max_ram=None, max_flash=None, trust=False,
    seed=None, dump=None, threads=1, activation_dtype='float32', dynamic_shapes=None,
    vela_system=None, vela_memory_mode=None, vela_config=None)
load(path)
import_model(path, *, shapes=None, state=None, constants=None)
verify(model, source, calls, *, rtol=None, atol=None, trust=False)
quantize(source, calls, *, keep_float=(), int8_io=False, dynamic_shapes=None, max_error=None,
    integer_only=False)
quantization_error(program, source, calls, *, dynamic_shapes=None)
stream(source, args=(), *, axis=-1, chunk=1)
to_executorch(program, partitioner=None, *, passes=(), config=None)
CKernel(op, symbol, sources=(), include_dirs=())
Model.__call__(self, /, *args, **kwargs)
Model.run(self, calls)
Model.benchmark(self, calls)
Model.reset(self)
Model.state_dict(self)
Model.load_state_dict(self, state)
Model.clone(self)
Model.save(self, path, *, selftest=None, prebuilt=False)
graph.functionalize(program)
graph.create_mutable_buffer(program, name, data)
graph.write_buffer(program, buffer, value)
graph.rebuild_signature(program)
graph.fold_noops(program)
graph.eliminate_common_subexpressions(program)
graph.reinplace(program, operators=None)
graph.create_buffer(program, name, data)
graph.is_mutable_buffer(program, node)
graph.buffer_aliases(program)
""".replace("\n    ", " ").split("\n")[1:-1]

COMPILE_OPTIONS = """--help --json --target --name --weights --weight-dtype --stream --int8
    --keep-float --int8-io --delegate --vela --max-ram --max-flash --dump --trust --seed
    --threads --activation-dtype --dynamic --max-error --integer-only --shape --state --constant
    --sample-rate --vela-system --vela-memory-mode --vela-config"""
FLAGS = {
    "compile": f"{COMPILE_OPTIONS} -o --output --selftest --prebuilt --inputs",
    "verify": f"{COMPILE_OPTIONS} --inputs --rtol --atol",
    "bench": f"{COMPILE_OPTIONS} --inputs --profile",
    "report": f"{COMPILE_OPTIONS} --inputs --html",
    "run": "--help --json --inputs -o --output --method --sample-rate",
}

DECLARATIONS = """
book_status book_reset(const book_context *context, book_state *state);
book_status book_forward(const book_context *context, book_state *state, book_scratch *scratch,
    const float *x, const int64_t *position, float *output_0, int64_t *output_1);
void book_get_cache(const book_state *state, float *value);
void book_set_cache(book_state *state, const float *value);
const void *weights; uint64_t weights_size; uint64_t weights_address;
    int (*read)(void *user, uint64_t address, void *to, size_t size);
    void *window; size_t window_size; void *user;
    int (*delegate)(void *user, int partition, const void *const *inputs, void *const *outputs);
BOOK_OK = 0, BOOK_ERROR_INDEX = 1, BOOK_ERROR_DIVISION = 2, BOOK_ERROR_ASSERTION = 3,
    BOOK_ERROR_KERNEL = 4, BOOK_ERROR_NEEDS_RESET = 5, BOOK_ERROR_WEIGHTS_MISSING = 6,
    BOOK_ERROR_WEIGHTS_TRUNCATED = 7, BOOK_ERROR_WEIGHTS_OVERFLOW = 8,
    BOOK_ERROR_WEIGHTS_MISALIGNED = 9, BOOK_ERROR_WEIGHTS_MISMATCH = 10,
    BOOK_ERROR_WEIGHTS_READ = 11, BOOK_ERROR_DELEGATE_MISSING = 12,
#define BOOK_STATE_BYTES
#define BOOK_SCRATCH_BYTES
#define BOOK_WEIGHTS_BYTES
#define BOOK_WINDOW_BYTES
#define BOOK_ALIGNED
#define BOOK_FORWARD_X_SIZE 6 #define BOOK_FORWARD_X_DIM0 1 #define BOOK_FORWARD_X_DIM1 6
#define BOOK_STATE_CACHE_SIZE 24
""".replace("\n    ", " ").split("\n")[1:-1]

WITH_THREADS = """
void *const *outputs); void *pool;
    void (*parallel_for)(void *pool, int count, void (*task)(void *job, int n), void *job);
    } book_context;
int book_start_threads(book_context *context, int threads);
void book_stop_threads(book_context *context);
#define BOOK_THREADS 3
""".replace("\n    ", " ").split("\n")[1:-1]


@pytest.mark.parametrize("pinned", PYTHON)
def test_a_function_keeps_its_parameters(pinned):
    name = pinned.partition("(")[0]
    parameters = inspect.signature(attrgetter(name)(rushlight)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert f"{name}{bare}" == pinned


def test_every_public_name_is_pinned():
    public = {*rushlight.__all__, *(f"graph.{name}" for name in rushlight.graph.__all__)}
    assert public - {line.partition("(")[0] for line in PYTHON} == {"Model", "RushlightError"}


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        make_parser().parse_args([command, "--help"])
    listed = set(re.findall(r"(?m)(?:^  |, )(--?[a-z][-\w]*)", capsys.readouterr().out))
    assert listed == {"-h", *FLAGS[command].split()}


@pytest.mark.parametrize("threads", [1, 3])
def test_the_header_keeps_its_declarations(threads, tmp_path):
    module, calls = notebook()
    model = rushlight.compile(module, calls[0], name="book", weights="external", threads=threads)
    model.save(tmp_path)
    header = " ".join(re.sub(r"/\*.*?\*/", "", (tmp_path / "book.h").read_text()).split())
    assert [line for line in DECLARATIONS if line not in header] == []
    assert [line for line in WITH_THREADS if line in header] == WITH_THREADS * (threads > 1)
