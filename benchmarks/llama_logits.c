// llama_logits MODEL LAST THREADS: llama.cpp's logits at the LAST positions of each text, as float32.
// A line of the input is a text's length, and then its ids.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    struct llama_context_params settings = llama_context_default_params();
    settings.n_threads = settings.n_threads_batch = atoi(argv[3]);
    struct llama_context *context = llama_init_from_model(model, settings);
    const int last = atoi(argv[2]), size = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int length; scanf("%d", &length) == 1;) {
        struct llama_batch batch = llama_batch_init(length, 0, 1);
        batch.n_tokens = length;
        for (int i = 0; i < length; i++) {
            if (scanf("%d", batch.token + i) != 1) return 1;
            batch.pos[i] = i;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = 0;
            batch.logits[i] = i >= length - last;
        }
        llama_memory_clear(llama_get_memory(context), true);
        if (llama_decode(context, batch)) return 1;
        for (int i = length - last; i < length; i++)
            fwrite(llama_get_logits_ith(context, i), sizeof(float), size, stdout);
        llama_batch_free(batch);
    }
    return 0;
}
