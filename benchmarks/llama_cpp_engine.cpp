// Times llama.cpp, or with SFI_IK ik_llama.cpp. llama_cpp_engine.py builds and starts it.
// Arguments: model, the cache's ggml type, flash attention, prompt, context, batch, threads,
// whether it times whole requests or single steps, and whether ik_llama.cpp repacks the weights.
#include <llama.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <random>
#include <sstream>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Tokens = std::vector<llama_token>;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void require(bool holds, const char* what) {
  if (!holds) std::fprintf(stderr, "llama.cpp: %s\n", what), std::exit(1);
}

// Gives each row one token, or if it is a prompt, gives them all to the row `only`.
void decode(llama_context* context, const Tokens& tokens, llama_pos position, int only = -1) {
  const int count = tokens.size();
  llama_batch batch = llama_batch_init(count, 0, 1);
  for (int& i = batch.n_tokens; i < count; ++i) {
    batch.token[i] = tokens[i], batch.pos[i] = only < 0 ? position : position + i;
    batch.logits[i] = only < 0 || i == count - 1;
    batch.n_seq_id[i] = 1, batch.seq_id[i][0] = only < 0 ? i : only;
  }
  require(llama_decode(context, batch) == 0, "a step failed");
  llama_synchronize(context);
  llama_batch_free(batch);
}

#ifdef SFI_IK

void clear(llama_context* context) { llama_kv_cache_clear(context); }

// Its saved state has another form, so each row really reads a prompt.
void fill(llama_context* context, ggml_type, uint32_t count, int rows) {
  Tokens tokens(count);
  for (uint32_t i = 0; i < count; ++i) tokens[i] = i % 251;
  for (int row = 0; row < rows; ++row) decode(context, tokens, 0, row);
}

#else

constexpr char kOtherForm[] = "this version saves its state in another form";

void clear(llama_context* context) { llama_memory_clear(llama_get_memory(context), false); }

// Reading a long prompt takes too long, so this stretches the saved state of one token. That is:
// a head, the cells' count, the cells, which start with their positions, some more fields, then
// each layer's K and each layer's V behind 12 bytes of their own, and a zero for each other row.
void fill(llama_context* context, ggml_type type, uint32_t tokens, int rows) {
  const llama_model* model = llama_get_model(context);
  const size_t channels =
      llama_model_n_embd(model) / llama_model_n_head(model) * llama_model_n_head_kv(model);
  const size_t row = ggml_row_size(type, channels), tensors = 2 * llama_model_n_layer(model);
  decode(context, {0}, 0);
  std::vector<uint8_t> one(llama_state_seq_get_size(context, 0)), state, data(row * tokens);
  llama_state_seq_get_data(context, one.data(), one.size(), 0);
  decode(context, {0}, 1);
  const size_t cell = llama_state_seq_get_size(context, 0) - one.size() - tensors * row;

  std::mt19937 random;
  std::normal_distribution<float> normal;
  std::vector<float> numbers(channels * tokens);
  for (float& x : numbers) x = normal(random);
  ggml_quantize_chunk(type, numbers.data(), data.data(), 0, tokens, channels, nullptr);

  const auto put = [&](const void* from, size_t bytes) {
    const auto* begin = static_cast<const uint8_t*>(from);
    state.insert(state.end(), begin, begin + bytes);
  };
  const size_t tail = 4 * (rows - 1), body = one.size() - tail - tensors * (12 + row);
  const uint32_t start[] = {1, 0, 1};  // one cell, at position 0, of one sequence
  const auto* mark = reinterpret_cast<const uint8_t*>(start);
  const size_t first = std::search(one.begin(), one.end(), mark, mark + 12) - one.begin() + 4;
  require(first + cell <= body, kOtherForm);
  put(one.data(), first - 4), put(&tokens, 4);
  for (uint32_t position = 0; position < tokens; ++position)
    put(&position, 4), put(&one[first + 4], cell - 4);
  put(&one[first + cell], body - first - cell);
  for (size_t i = 0; i < tensors; ++i)
    put(&one[body + i * (12 + row)], 12), put(data.data(), data.size());
  put(one.data() + one.size() - tail, tail);

  const llama_memory_t memory = llama_get_memory(context);
  for (int i = 0; i < rows; ++i) {
    llama_state_seq_set_data(context, state.data(), state.size(), i);
    require(llama_memory_seq_pos_max(memory, i) + 1 == static_cast<llama_pos>(tokens), kOtherForm);
  }
}

#endif

void time_steps(llama_context* context, llama_pos position, int rows) {
  for (Tokens tokens(rows);; ++position) {
    for (llama_token& token : tokens) {
      if (!(std::cin >> token)) return;
    }
    const auto start = Clock::now();
    decode(context, tokens, position);
    std::cout << seconds_since(start) << std::endl;
  }
}

void time_requests(llama_context* context, int rows) {
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
  const auto best = [&](int place) -> llama_token {
    const float* logits = llama_get_logits_ith(context, place);
    return std::max_element(logits, logits + vocabulary) - logits;
  };
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream numbers(line);
    int new_tokens;
    numbers >> new_tokens;
    Tokens prompts, tokens(rows);
    for (llama_token token; numbers >> token;) prompts.push_back(token);
    const int length = prompts.size() / rows;
    clear(context);
    const auto start = Clock::now();
    for (int row = 0; row < rows; ++row) {
      const auto prompt = prompts.begin() + row * length;
      decode(context, Tokens(prompt, prompt + length), 0, row);
      tokens[row] = best(-1);
    }
    const double first = seconds_since(start);
    Tokens answer = {tokens[0]};
    for (int i = 0; i < new_tokens - 1; ++i) {
      decode(context, tokens, length + i);
      for (int row = 0; row < rows; ++row) tokens[row] = best(row);
      answer.push_back(tokens[0]);
    }
    std::cout << first << ' ' << seconds_since(start);
    for (const llama_token token : answer) std::cout << ' ' << token;
    std::cout << std::endl;
  }
}

}  // namespace

int main(int argc, char** argv) {
  require(argc == 10, "nine arguments are needed");
  const auto number = [&](int i) { return std::atoi(argv[i]); };
  const int rows = number(6);
  const bool is_request = number(8);
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
      },
      nullptr);
#ifndef SFI_IK
  if (const char* path = std::getenv("GGML_BACKEND_PATH"))
    require(ggml_backend_load(path), "the back end does not load");
#endif
  llama_backend_init();
  llama_model_params on_cpu = llama_model_default_params();
  on_cpu.n_gpu_layers = 0;
#ifdef SFI_IK
  on_cpu.repack_tensors = number(9), on_cpu.use_mmap = false;
#else
  on_cpu.load_mode = LLAMA_LOAD_MODE_NONE;  // A mapped file would stay beside its repacked copy.
#endif
  llama_model* model = llama_model_load_from_file(argv[1], on_cpu);
  require(model, "the model does not load");

  llama_context_params options = llama_context_default_params();
  options.type_k = options.type_v = static_cast<ggml_type>(number(2));
#ifdef SFI_IK
  options.flash_attn = number(3);
#else
  options.flash_attn_type = static_cast<llama_flash_attn_type>(number(3));
  options.kv_unified = false;
#endif
  options.n_ctx = number(5) * rows, options.n_seq_max = rows;
  options.n_batch = std::max<uint32_t>(options.n_batch, number(4));
  options.n_threads = options.n_threads_batch = number(7);
  llama_context* context = llama_init_from_model(model, options);
  require(context, "the context does not fit");
  if (!is_request) fill(context, options.type_k, number(4), rows);
  std::fprintf(stderr, "llama.cpp: %s\n", llama_print_system_info());

  std::cout << R"({"dense": true})" << std::endl;
  is_request ? time_requests(context, rows) : time_steps(context, number(4), rows);
}
