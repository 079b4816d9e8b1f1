// Runs every kernel on fixed inputs of odd shapes, and prints the results for check_kernels.py.
// Each array is an allocation of exactly its size, so that AddressSanitizer sees any overrun.
#include <stdio.h>

#include "kernels.c"

static uint32_t state = 1;

static float *noise(int64_t count, float centre, float spread) {
    float *values = malloc(sizeof(float) * count);
    for (int64_t i = 0; i < count; i++) {
        state = state * 1664525 + 1013904223;
        values[i] = centre + spread * ((state >> 8) / 8388608.f - 1);
    }
    return values;
}

static void show(const char *kernel, int variant, const float *values, int64_t count) {
    printf("%s/%d", kernel, variant);
    for (int64_t i = 0; i < count; i++) printf(" %.9g", values[i]);
    puts("");
}

static Matrix *matrix(Matrix format, int64_t outputs, int64_t inputs) {
    Matrix *m = memcpy(malloc(sizeof format), &format, sizeof format);
    m->inputs = inputs, m->outputs = round_up(outputs, PANEL);
    m->bias = noise(m->outputs, 0, 0);
    m->blocks = malloc(m->outputs / PANEL * blocks_of(m) * block_bytes(m));
    if (!m->offsets) {
        pack(m, 0, noise(outputs * inputs, 0, 0.2f), outputs, NULL, NULL, 2);
        return m;
    }
    const int64_t groups = outputs * ((inputs + HALF - 1) / HALF);
    const float *codes = noise(outputs * inputs, 0, 8), *scales = noise(groups, 0.02f, 0.01f);
    pack(m, 0, codes, outputs, scales, noise(groups, 0, 0.1f), 2);
    return m;
}

static void products(Matrix format, int variant) {
    for (int64_t inputs = 1; inputs < 140; inputs += 67) {
        const Matrix *m = matrix(format, 70, inputs);
        float *weights = noise(2 * inputs, 0, 0);
        unpack(m, (int64_t[]){0, 69}, 2, weights);
        show("unpack", variant, weights, 2 * inputs);
        for (int64_t rows = 1; rows < 300; rows = rows < 13 ? rows + 1 : 4 * rows) {
            float *y = noise(rows * m->outputs, 0, 0);
            linear(m, noise(rows * inputs, 0, 1), rows, y, 2);
            show("linear", variant, y, rows * m->outputs);
        }
    }
}

// Two layers, of which one has a window and every norm. A second pass reads the first one's cache.
static void passes(Matrix format, int variant) {
    enum { HIDDEN = 70, HEADS = 6, KV_HEADS = 2, HEAD = 20, INNER = 100, WORDS = 37, SLOTS = 44 };
    const Rotary rotary = {noise(7, 0.5f, 0.5f), 7, 1.1};
    Layer layers[2];
    const Matrix *head = matrix(format, WORDS, HIDDEN);
    const Model model = {
        layers, &rotary, head, noise(HIDDEN, 1, 0.2f), .layer_count = 2, .rotary_count = 1,
        .hidden = HIDDEN, .heads = HEADS, .kv_heads = KV_HEADS, .head_size = HEAD,
        .activation = variant % 2, .capacity = SLOTS, .narrow_cache = format.groups > 0,
        .epsilon = 1e-5, .query_scale = 0.2, .attention_cap = variant % 2 * 5};
    for (Layer *layer = layers; layer < layers + 2; layer++) {
        *layer = (Layer){.cache = malloc(2 * KV_HEADS * SLOTS * entry_bytes(&model))};
        layer->qkv = matrix(format, round_up(HEADS * HEAD, PANEL) + 2 * PANEL, HIDDEN);
        layer->out = matrix(format, HIDDEN, HEADS * HEAD);
        layer->gate_up = matrix(format, 2 * round_up(INNER, PANEL), HIDDEN);
        layer->down = matrix(format, HIDDEN, INNER);
        layer->before_attention = layer->before_mlp = noise(HIDDEN, 1, 0.2f);
    }
    layers[1].window = 5;
    layers[1].query = layers[1].key = noise(HEAD, 1, 0.2f);
    layers[1].after_attention = layers[1].after_mlp = noise(HIDDEN, 1, 0.2f);
    int32_t *first = malloc(sizeof(int32_t) * 41), second[3] = {2, 0, 1};
    for (int i = 0; i < 41; i++) first[i] = SLOTS - 1 - i;
    float *hidden = noise(3 * HIDDEN, 0, 0), *logits = noise(3 * head->outputs, 0, 0);
    forward(&model, &(Row){first, 37, 37}, 1, noise(37 * HIDDEN, 0, 1), NULL, 0, NULL, NULL, 2);
    const Row rows[] = {{first, 41, 4}, {second, 3, 3}};
    forward(&model, rows, 2, noise(7 * HIDDEN, 0, 1), (int64_t[]){0, 3, 6}, 3, hidden, logits, 2);
    show(format.coding == INT4 ? "forward-bytes" : "forward", variant, logits, 3 * head->outputs);
}

static void rules(int64_t size) {
    const float *p = noise(2 * size, 1.f / size, 1.f / size), *q = noise(2 * size, 1.f / size, 1.f / size);
    const float budgets[] = {0.01f, 0.1f};
    float *pi = noise(2 * size, 0, 0);
    clamp_to_odds(p, q, (float[]){2, 5}, pi, 2, size, 2);
    show("odds", size, pi, 2 * size);
    clamp_moving(p, q, budgets, pi, 2, size, 2);
    show("moving", size, pi, 2 * size);
    for (int divergence = KL; divergence <= AMARI; divergence++) {
        clamp_within(p, q, budgets, pi, 2, size, 2, divergence, 1.5);
        show("within", divergence, pi, 2 * size);
    }
}

int main(void) {
    const Matrix formats[] = {
        {.coding = FLOAT32}, {.coding = BFLOAT16}, {.coding = FLOAT16},
        {.coding = INT16, .groups = 1}, {.coding = FLOAT12, .groups = 1},
        {.coding = INT8, .groups = 1}, {.coding = INT4, .groups = 2},
        {.coding = INT8, .groups = 2, .half_scales = 1},
        {.coding = INT4, .groups = 2, .half_scales = 1},
        {.coding = INT8, .groups = 2, .half_scales = 1, .offsets = 1},
        {.coding = INT4, .groups = 2, .half_scales = 1, .offsets = 1}};
    for (int i = 0; i < (int)(sizeof formats / sizeof *formats); i++) {
        products(formats[i], i);
        passes(formats[i], i);
    }
    rules(37);
    rules(4099);
}
