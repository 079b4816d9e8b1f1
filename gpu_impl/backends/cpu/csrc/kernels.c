// The library's entry points: a linear layer, the Llama family's forward pass, and the odds rule.
// The structures are mirrored in library.py. Functions that return a status give 0 for success
// and 1 when memory runs out.
#include <stdlib.h>

#include "attention.h"
#include "matmul.h"
#include "odds.h"

typedef struct {
    const Matrix *qkv, *out, *gate_up, *down;
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm;  // the last two may be null
    float *cache;    // [key or value][head][slot][head size, padded to 16]
    int64_t window;  // 0 for none
} Layer;

typedef struct {
    const Layer *layers;
    const Matrix *head;
    const float *norm, *frequencies;
    int64_t layer_count, hidden, intermediate, heads, kv_heads, head_size, capacity;
    double epsilon, rotary_scale;
} Llama;

// One row of a batch: `count` new tokens that end a sequence of `length`.
typedef struct {
    const int32_t *slots;
    int64_t length, count;
} Row;

typedef struct {
    const Row *row;
    int64_t position;
} Place;

int lanes(void) { return LANES; }

int has_bfloat16_dot(void) { return TILES_OF[BFLOAT16_DOT] != 0; }

void clamp_to_odds(const float *draft, const float *target, int64_t rows, int64_t size,
                   const float *odds, float *pi, int threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (int64_t row = 0; row < rows; row++)
        solve_odds(draft + row * size, target + row * size, size, odds[row], pi + row * size);
}

int linear(const Matrix *m, const float *x, int64_t width, int64_t rows, float *y, int threads) {
    float *staged = aligned_alloc(64, sizeof(float) * rows * m->inputs);
    if (!staged) return 1;
    Share shares[threads];
#pragma omp parallel num_threads(threads)
    matmul(m, x, width, width, rows, y, 0, staged, shares);
    free(staged);
    return 0;
}

INLINE void pack_panel(char *out, const char *rows, int64_t width, const int unit) {
    for (int64_t start = 0; start < width; start += 16)
        for (int lane = 0; lane < LANES; lane++)
            for (int64_t k = start; k < start + 16; k++)
                memcpy(out + (k * LANES + lane) * unit, rows + (lane * width + k) * unit, unit);
}

// Turn rows[panels * LANES][width] into out[panels][width][LANES]. An entry has `unit` bytes.
void pack(char *out, const char *rows, int64_t panels, int64_t width, int unit, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t panel = 0; panel < panels; panel++) {
        const int64_t start = panel * LANES * width * unit;
        if (unit == 4) pack_panel(out + start, rows + start, width, 4);
        if (unit == 2) pack_panel(out + start, rows + start, width, 2);
        if (unit == 1) pack_panel(out + start, rows + start, width, 1);
    }
}

static void rms_norm(float *out, const float *x, const float *weight, int64_t n, float epsilon) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < n; i++) squares += x[i] * x[i];
    const float scale = 1 / sqrtf(squares / n + epsilon);
#pragma omp simd
    for (int64_t i = 0; i < n; i++) out[i] = x[i] * scale * weight[i];
}

// Normalise a head if the model does, rotate it by its position and pad it with zeros.
static void place_head(const Llama *model, float *out, float *head, const float *norm,
                       const float *rotation, float scale) {
    const int64_t size = model->head_size, half = size / 2;
    if (norm) rms_norm(head, head, norm, size, model->epsilon);
#pragma omp simd
    for (int64_t i = 0; i < half; i++) {
        out[i] = scale * (head[i] * rotation[i] - head[half + i] * rotation[half + i]);
        out[half + i] = scale * (head[half + i] * rotation[i] + head[i] * rotation[half + i]);
    }
    memset(out + size, 0, sizeof(float) * (round_up(size, 16) - size));
}

// Move the projections into `queries` and the cache.
static void store(const Llama *model, const Layer *layer, const Place *places, int64_t tokens,
                  float *qkv, const float *rotations, float *queries) {
    const int64_t size = model->head_size, width = round_up(size, 16);
    const int64_t group = model->heads / model->kv_heads, plane = model->capacity * width;
#pragma omp for collapse(2)
    for (int64_t kv = 0; kv < model->kv_heads; kv++)
        for (int64_t t = 0; t < tokens; t++) {
            float *from = qkv + t * layer->qkv->outputs;
            const float *rotation = rotations + t * size;
            for (int64_t h = kv * group; h < (kv + 1) * group; h++)
                place_head(model, queries + (t * model->heads + h) * width, from + h * size,
                           layer->query_norm, rotation, 1 / sqrtf(size));
            float *key = layer->cache + kv * plane + places[t].row->slots[places[t].position] * width;
            float *value = key + model->kv_heads * plane;
            from += (model->heads + kv) * size;
            place_head(model, key, from, layer->key_norm, rotation, 1);
            memcpy(value, from + model->kv_heads * size, sizeof(float) * size);
            memset(value + size, 0, sizeof(float) * (width - size));
        }
}

// Replace each query by its attention output. Threads take equal runs of (head, token) pairs.
static void attend_all(const Llama *model, const Layer *layer, const Place *places, int64_t tokens,
                       float *queries, float *scores) {
    const int64_t width = round_up(model->head_size, 16), plane = model->capacity * width;
    const int64_t group = model->heads / model->kv_heads, work = model->heads * tokens;
    const int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    const int64_t stop = work * (thread + 1) / threads;
    for (int64_t next = work * thread / threads; next < stop;) {
        const int64_t kv = next / group / tokens;
        const Row *row = places[next / group % tokens].row;
        Query batch[QUERIES];
        int n = 0;
        for (; n < QUERIES && next < stop && next / group / tokens == kv; n++, next++) {
            const int64_t t = next / group % tokens, end = places[t].position + 1;
            if (places[t].row != row) break;
            float *query = queries + (t * model->heads + kv * group + next % group) * width;
            const int64_t first = layer->window && end > layer->window ? end - layer->window : 0;
            batch[n] = (Query){query, query, first, end};
        }
        const float *keys = layer->cache + kv * plane;
        attend(batch, n, keys, keys + model->kv_heads * plane, row->slots, width, scores);
    }
#pragma omp barrier
}

static void norm_rows(const Llama *model, float *out, const float *x, int64_t stride,
                      const float *weight, int64_t tokens) {
#pragma omp for
    for (int64_t t = 0; t < tokens; t++)
        rms_norm(out + t * model->hidden, x + t * stride, weight, model->hidden, model->epsilon);
}

// The gates become silu(gate)·up. Both halves are padded to whole vectors.
static void activate(float *gate_up, int64_t stride, int64_t half, int64_t tokens) {
#pragma omp for collapse(2)
    for (int64_t i = 0; i < half; i += LANES)
        for (int64_t t = 0; t < tokens; t++) {
            float *gate = gate_up + t * stride + i;
            AT(gate) = AT(gate) / (1 + exp_lanes(-AT(gate))) * AT(gate + half);
        }
}

// Run the rows' new tokens, whose embeddings are x[token][hidden], through the model.
// The `wanted` tokens listed in `picks` get hidden[wanted][hidden] and logits[wanted][outputs].
int llama(const Llama *model, const Row *rows, int64_t row_count, const float *x,
          const int64_t *picks, int64_t wanted, float *hidden, float *logits, int threads) {
    const Layer *shape = model->layers;
    const int64_t size = model->head_size, stride = shape->out->outputs;
    const int64_t attended = model->heads * round_up(size, 16);
    int64_t tokens = 0, longest = 0;
    for (const Row *row = rows; row < rows + row_count; row++) {
        tokens += row->count;
        longest = row->length > longest ? row->length : longest;
    }
    const int64_t widest = shape->qkv->inputs + shape->out->inputs + shape->down->inputs;
    const int64_t score_room = QUERIES * round_up(longest, 16);
    const int64_t sizes[] = {stride, round_up(model->hidden, 16), shape->qkv->outputs, attended,
                             shape->gate_up->outputs, widest, round_up(size, 16)};
    int64_t offsets[8] = {threads * score_room};
    for (int i = 0; i < 7; i++) offsets[i + 1] = offsets[i] + tokens * sizes[i];
    float *memory = aligned_alloc(64, sizeof(float) * offsets[7] + 64 * tokens);
    if (!memory) return 1;
    float *stream = memory + offsets[0], *normed = memory + offsets[1], *qkv = memory + offsets[2];
    float *queries = memory + offsets[3], *gate_up = memory + offsets[4];
    float *staged = memory + offsets[5], *rotations = memory + offsets[6];
    Place *places = (Place *)(memory + offsets[7]), *place = places;
    for (const Row *row = rows; row < rows + row_count; row++)
        for (int64_t position = row->length - row->count; position < row->length; position++)
            *place++ = (Place){row, position};

    Share shares[threads];
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t t = 0; t < tokens; t++) {
            memset(stream + t * stride, 0, sizeof(float) * stride);
            memcpy(stream + t * stride, x + t * model->hidden, sizeof(float) * model->hidden);
            for (int64_t i = 0; i < size / 2; i++) {
                const float angle = places[t].position * model->frequencies[i];
                rotations[t * size + i] = model->rotary_scale * cosf(angle);
                rotations[t * size + size / 2 + i] = model->rotary_scale * sinf(angle);
            }
        }
        const Layer *last = model->layers + model->layer_count - 1;
        for (const Layer *layer = model->layers; layer <= last; layer++) {
            norm_rows(model, normed, stream, stride, layer->attention_norm, tokens);
            matmul(layer->qkv, normed, model->hidden, model->hidden, tokens, qkv, 0, staged, shares);
            store(model, layer, places, tokens, qkv, rotations, queries);
            if (layer == last && !wanted) break;
            attend_all(model, layer, places, tokens, queries,
                       memory + omp_get_thread_num() * score_room);
            matmul(layer->out, queries, attended, attended, tokens, stream, 1, staged, shares);
            norm_rows(model, normed, stream, stride, layer->mlp_norm, tokens);
            matmul(layer->gate_up, normed, model->hidden, model->hidden, tokens, gate_up, 0, staged,
                   shares);
            activate(gate_up, layer->gate_up->outputs, round_up(model->intermediate, 16), tokens);
            matmul(layer->down, gate_up, layer->gate_up->outputs, model->intermediate, tokens,
                   stream, 1, staged, shares);
        }
#pragma omp for
        for (int64_t i = 0; i < wanted; i++)
            rms_norm(hidden + i * model->hidden, stream + picks[i] * stride, model->norm,
                     model->hidden, model->epsilon);
        if (wanted)
            matmul(model->head, hidden, model->hidden, model->hidden, wanted, logits, 0, staged,
                   shares);
    }
    free(memory);
    return 0;
}
