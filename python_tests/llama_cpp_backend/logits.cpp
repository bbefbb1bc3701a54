// Writes a model's logits for the end of a prompt, and for the decode steps after it.
// Arguments: the model, the prompt's length, a file of int32 tokens, and the file for the logits.
#include <llama.h>

#include <fstream>
#include <string>
#include <vector>

int main(int, char** argv) {
  ggml_backend_load_all();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return 1;
  std::vector<llama_token> tokens;
  std::ifstream in(argv[3], std::ios::binary);
  for (llama_token token; in.read(reinterpret_cast<char*>(&token), sizeof token);)
    tokens.push_back(token);

  llama_context_params options = llama_context_default_params();
  options.n_ctx = options.n_batch = tokens.size();
  options.n_threads = options.n_threads_batch = 2;
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  llama_context* context = llama_init_from_model(model, options);
  if (!context) return 1;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  std::ofstream out(argv[4], std::ios::binary);
  for (size_t begin = 0, end = std::stoi(argv[2]); end <= tokens.size(); begin = end++) {
    if (llama_decode(context, llama_batch_get_one(&tokens[begin], end - begin))) return 1;
    out.write(reinterpret_cast<char*>(llama_get_logits_ith(context, -1)), 4 * vocabulary);
  }
  llama_free(context);
  llama_model_free(model);
}
