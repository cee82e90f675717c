// As much of cuDNN as torch needs to lay an RNN's weights out in one buffer, and to find them there again.
// The arithmetic is in cuda_only.py.
#include <stdlib.h>

#define ALIAS(name, body) extern int name##_alias() __asm__(#name) __attribute__((alias(#body)));

enum { FLOAT, DOUBLE };
enum { RELU, TANH, LSTM, GRU };

typedef struct { int gates, directions, dtype, input, hidden, output, layers; } Rnn;
typedef struct { int dtype, elements; } Part;

static int succeed() { return 0; }
static int give_handle(void** handle) { return *handle = calloc(1, sizeof(Rnn)), 0; }
static int release(void* handle) { return free(handle), 0; }

ALIAS(cudnnCreate, give_handle)
ALIAS(cudnnSetStream, succeed)
ALIAS(cudnnCreateDropoutDescriptor, give_handle)
ALIAS(cudnnSetDropoutDescriptor, succeed)
ALIAS(cudnnDestroyDropoutDescriptor, release)
ALIAS(cudnnCreateTensorDescriptor, give_handle)
ALIAS(cudnnSetTensorNdDescriptor, succeed)
ALIAS(cudnnDestroyTensorDescriptor, release)
ALIAS(cudnnCreateRNNDescriptor, give_handle)
ALIAS(cudnnDestroyRNNDescriptor, release)

int cudnnSetRNNDescriptor_v8(Rnn* rnn, int algorithm, int cell, int biases, int is_bidirectional, int input_mode,
                             int dtype, int precision, int math, int input, int hidden, int output, int layers) {
  int gates = cell == LSTM ? 4 : cell == GRU ? 3 : 1;
  return *rnn = (Rnn){gates, 1 + is_bidirectional, dtype, input, hidden, output, layers}, 0;
}

// Each direction of a layer has the gates' matrices for the input, those for the state, any projection, and the biases.
static int matrix_elements(Rnn* rnn, int layer, int matrix) {
  if (matrix == 2 * rnn->gates) return rnn->output < rnn->hidden ? rnn->output * rnn->hidden : 0;
  if (matrix >= rnn->gates) return rnn->hidden * rnn->output;
  return rnn->hidden * (layer < rnn->directions ? rnn->input : rnn->directions * rnn->output);
}

static size_t offset(Rnn* rnn, int layer, int matrices, int biases) {
  size_t elements = biases * rnn->hidden;
  for (int matrix = 0; matrix < matrices; matrix++) elements += matrix_elements(rnn, layer, matrix);
  size_t earlier = layer ? offset(rnn, layer - 1, 2 * rnn->gates + 1, 2 * rnn->gates) : 0;
  return earlier + elements * (rnn->dtype == DOUBLE ? 8 : rnn->dtype == FLOAT ? 4 : 2);
}

int cudnnGetRNNWeightSpaceSize(void* handle, Rnn* rnn, size_t* size) {
  return *size = offset(rnn, rnn->layers * rnn->directions, 0, 0), 0;
}

int cudnnGetRNNWeightParams(void* handle, Rnn* rnn, int layer, size_t size, char* buffer, int index, Part* matrix,
                            void** matrix_address, Part* bias, void** bias_address) {
  if (matrix) *matrix = (Part){rnn->dtype, matrix_elements(rnn, layer, index)};
  if (matrix_address) *matrix_address = buffer + offset(rnn, layer, index, 0);
  if (bias) *bias = (Part){rnn->dtype, rnn->hidden};
  if (bias_address) *bias_address = buffer + offset(rnn, layer, 2 * rnn->gates + 1, index);
  return 0;
}

int cudnnGetTensorNdDescriptor(Part* part, int wanted, int* dtype, int* rank, int* sizes, int* strides) {
  *dtype = part->dtype, *rank = 3;
  sizes[0] = sizes[2] = strides[1] = strides[2] = 1;
  sizes[1] = strides[0] = part->elements;
  return 0;
}
