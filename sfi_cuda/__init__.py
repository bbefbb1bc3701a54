from sfi_cuda.config import Config
