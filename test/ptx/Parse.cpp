// Reads the text of a module: its declarations, and the operands of its instructions.

#include "test/ptx/Code.h"

#include <cstring>
#include <set>

namespace fsdpc::ptx {
namespace {

size_t alignUp(size_t bytes, size_t alignment) { return (bytes + alignment - 1) / alignment * alignment; }
bool isDigit(char c) { return c >= '0' && c <= '9'; }

class Tokens {
public:
  explicit Tokens(std::string_view text) : rest_(text) { next(); }

  std::string_view peek() const { return token_; }
  const char *position() const { return token_.data(); }

  std::string_view next() {
    while (!rest_.empty() && (rest_[0] <= ' ' || rest_.starts_with("//") || rest_.starts_with("/*"))) {
      const std::string_view end = rest_[0] <= ' ' ? rest_.substr(0, 1) : rest_[1] == '/' ? "\n" : "*/";
      rest_.remove_prefix(std::min(rest_.find(end), rest_.size() - end.size()) + end.size());
    }
    if (token_.empty() && std::exchange(hasStarted_, true))
      throw Error("the PTX ends too early");
    size_t length = 0;
    while (length < rest_.size()) {
      if (rest_.substr(length).starts_with("::"))
        length += 2;
      else if (std::isalnum(rest_[length]) != 0 || std::string_view("_$%.").find(rest_[length]) != rest_.npos)
        ++length;
      else
        break;
    }
    const std::string_view taken = std::exchange(token_, rest_.substr(0, std::max<size_t>(length, 1)));
    rest_.remove_prefix(token_.size());
    return taken;
  }

  bool take(std::string_view token) { return token_ == token && !next().empty(); }

  void expect(std::string_view token) {
    if (!take(token))
      throw Error("the PTX has '", token_, "' where '", token, "' belongs");
  }

  void skipPast(std::string_view token) {
    while (next() != token) {
    }
  }

  void skipLine() {
    rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
    next();
  }

  /// Reads an integer, or the bits of a float as `type` holds it.
  uint64_t number(Type type = {}) {
    const bool isNegative = take("-");
    const std::string text(next());
    if (!isDigit(text[0]))
      throw Error("the PTX has '", text, "' where a number belongs");
    const int base = text.size() > 2 ? std::tolower(text[1]) : 0;
    if (base == 'f' || base == 'd') {
      const uint64_t bits = std::stoull(text.substr(2), nullptr, 16);
      const Type written = {Type::Float, static_cast<uint8_t>(base == 'f' ? 32 : 64)};
      if (!isNegative && (!type.isFloat() || type.bits == written.bits))
        return bits;
      return fromDouble(type.isFloat() ? type : written, toDouble(written, bits) * (isNegative ? -1 : 1));
    }
    if (text.find('.') != text.npos)
      return fromDouble(type, std::stod(text) * (isNegative ? -1 : 1));
    const uint64_t value = std::stoull(text, nullptr, 0);
    return isNegative ? -value : value;
  }

private:
  std::string_view rest_;
  std::string_view token_;
  bool hasStarted_ = false;
};

struct Declaration {
  std::string_view name;
  Type type;
  size_t alignment = 0;
  /// An array without a size has none.
  size_t bytes = 0;
};

/// Reads what follows a state space, as in `.align 8 .b8 name[80]`.
Declaration readDeclaration(Tokens &tokens) {
  Declaration declared;
  for (bool isPointer = false; tokens.peek().starts_with('.');) {
    const std::string_view word = tokens.next();
    isPointer |= word.starts_with(".ptr");
    if (word.ends_with(".align")) {
      const size_t alignment = tokens.number();
      declared.alignment = isPointer ? declared.alignment : alignment;
    } else if (const std::optional<Type> type = typeNamed(word.substr(1))) {
      declared.type = *type;
    } else if (!isPointer) {
      throw Error("the PTX interpreter does not know '", word, "' in a declaration");
    }
  }
  declared.name = tokens.next();
  declared.bytes = declared.type.bits / 8;
  declared.alignment = std::max(declared.alignment, declared.bytes);
  for (; tokens.take("["); tokens.expect("]"))
    declared.bytes *= tokens.peek() == "]" ? 0 : tokens.number();
  return declared;
}

struct ModuleScope {
  std::map<std::string_view, uint64_t> addresses;
  std::map<std::string_view, Declaration> shared;
  std::shared_ptr<Variables> variables = std::make_shared<Variables>();
};

void readVariable(Tokens &tokens, ModuleScope &module) {
  constexpr size_t kHeapAlignment = 16;
  const Declaration declared = readDeclaration(tokens);
  if (declared.alignment > kHeapAlignment)
    throw Error("the PTX interpreter cannot align ", declared.name, " to ", declared.alignment, " bytes");
  std::vector<std::byte> storage;
  if (tokens.take("=")) {
    tokens.take("{");
    do {
      const uint64_t value = tokens.number(declared.type);
      const auto *bytes = reinterpret_cast<const std::byte *>(&value);
      storage.insert(storage.end(), bytes, bytes + (declared.type.bits / 8));
    } while (tokens.take(","));
    tokens.take("}");
  }
  tokens.expect(";");
  storage.resize(std::max({storage.size(), declared.bytes, size_t{1}}));
  const auto address = reinterpret_cast<uint64_t>(storage.data());
  module.addresses[declared.name] = address;
  (*module.variables)[address] = std::move(storage);
}

class KernelReader {
public:
  KernelReader(Tokens &tokens, const ModuleScope &module)
      : tokens_(tokens), addresses_(module.addresses), shared_(module.shared) {
    code_->variables = module.variables;
    for (int number = 0; const std::string_view name : kSpecialRegisters)
      scopes_[0].registers[name] = number++;
    scopes_[0].declared.insert("_");
  }

  Kernel read() {
    Kernel kernel;
    kernel.name = tokens_.next();
    try {
      readSignature(kernel);
      do
        readStatement();
      while (scopes_.size() > 1);
      finish();
    } catch (const std::exception &error) {
      throw Error(kernel.name, ": ", error.what());
    }
    kernel.code = code_;
    return kernel;
  }

private:
  struct Scope {
    std::set<std::string_view> declared;
    /// Only a register that is used gets a number.
    std::map<std::string_view, int> registers;
  };

  void readSignature(Kernel &kernel) {
    tokens_.expect("(");
    for (size_t end = 0; tokens_.take(".param"); tokens_.take(",")) {
      const Declaration declared = readDeclaration(tokens_);
      const size_t offset = addresses_[declared.name] = alignUp(end, declared.alignment);
      kernel.parameters.push_back({offset, declared.bytes});
      end = offset + declared.bytes;
    }
    tokens_.expect(")");
    while (tokens_.peek() != "{") {
      if (const std::string_view word = tokens_.next(); word == ".maxntid" || word == ".reqntid")
        for (kernel.maxThreads = tokens_.number(); tokens_.take(",");)
          kernel.maxThreads *= tokens_.number();
    }
  }

  void readStatement() {
    if (tokens_.take("{")) {
      scopes_.emplace_back();
    } else if (tokens_.take("}")) {
      scopes_.pop_back();
    } else if (tokens_.peek() == ".reg" || tokens_.peek().starts_with(".reg.")) {
      while (!tokens_.take(";"))
        if (const std::string_view word = tokens_.next(); word == "<")
          tokens_.skipPast(">");
        else
          scopes_.back().declared.insert(word);
    } else if (tokens_.take(".shared")) {
      const Declaration declared = readDeclaration(tokens_);
      shared_[declared.name] = declared;
    } else if (tokens_.take(".local")) {
      const Declaration declared = readDeclaration(tokens_);
      addresses_[declared.name] = alignUp(code_->localBytes, declared.alignment);
      code_->localBytes = addresses_[declared.name] + declared.bytes;
    } else if (tokens_.take(".pragma")) {
      tokens_.skipPast(";");
    } else if (tokens_.peek() == ".loc") {
      tokens_.skipLine();
    } else if (tokens_.peek() == ".param") {
      throw Error("the PTX interpreter does not know calls of functions");
    } else if (!tokens_.take(";")) {
      readInstructionOrLabel();
    }
  }

  void readInstructionOrLabel() {
    const char *start = tokens_.position();
    Instruction instruction;
    if (tokens_.take("@")) {
      instruction.guardIsNegated = tokens_.take("!");
      instruction.guard = readValue({});
    }
    const std::string_view name = tokens_.next();
    if (tokens_.take(":")) {
      if (!labels_.emplace(name, code_->instructions.size()).second)
        throw Error("the label ", name, " is there twice");
      return;
    }
    std::vector<int> widths;
    if (name == "bra" || name == "bra.uni")
      branches_.emplace_back(code_->instructions.size(), tokens_.next());
    for (const Type type = typeNamed(name.substr(name.rfind('.') + 1)).value_or(Type()); tokens_.peek() != ";";
         tokens_.take(","))
      widths.push_back(readOperand(instruction, type));
    const std::string_view text(start, tokens_.position());
    tokens_.expect(";");
    for (const char c : text)
      if (c > ' ' || !instruction.text.ends_with(' '))
        instruction.text += std::max(c, ' ');
    if (!decode({name, std::move(widths)}, instruction))
      throw Error("the PTX interpreter does not know '", instruction.text, "'");
    code_->instructions.push_back(std::move(instruction));
  }

  /// Returns the number of registers that the operand has.
  int readOperand(Instruction &instruction, Type type) {
    if (tokens_.take("{")) {
      int width = 0;
      for (; !tokens_.take("}"); tokens_.take(","), ++width)
        instruction.operands.push_back(readValue(type));
      return width;
    }
    const bool isAddress = tokens_.take("[");
    instruction.operands.push_back(readValue(isAddress ? Type() : type));
    if (isAddress) {
      instruction.offset = tokens_.take("+") || tokens_.peek() == "-" ? tokens_.number() : 0;
      tokens_.expect("]");
    }
    if (tokens_.take("|"))
      instruction.secondResult = readValue({});
    return 1;
  }

  int readValue(Type type) {
    if (tokens_.peek() == "-" || isDigit(tokens_.peek()[0]))
      return constant(tokens_.number(type));
    const std::string_view name = tokens_.next();
    const std::string_view family = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (size_t depth = scopes_.size(); depth-- > 0;) {
      Scope &scope = scopes_[depth];
      if (const auto found = scope.registers.find(name); found != scope.registers.end())
        return found->second;
      if (scope.declared.contains(name) || (family.starts_with('%') && scope.declared.contains(family)))
        return scope.registers[name] = code_->registers++;
    }
    if (name == "WARP_SZ")
      return constant(kWarpLanes);
    if (const auto found = shared_.find(name); found != shared_.end() && !addresses_.contains(name)) {
      if (found->second.bytes == 0) {
        dynamicShared_ = dynamicShared_ ? dynamicShared_ : newConstant(0);
        return *dynamicShared_;
      }
      addresses_[name] = alignUp(code_->sharedBytes, found->second.alignment);
      code_->sharedBytes = addresses_[name] + found->second.bytes;
    }
    if (const auto found = addresses_.find(name); found != addresses_.end())
      return constant(found->second);
    throw Error("the PTX interpreter does not know the operand '", name, "'");
  }

  int newConstant(uint64_t value) {
    code_->constants.emplace_back().fill(value);
    return ~static_cast<int>(code_->constants.size() - 1);
  }

  int constant(uint64_t value) {
    const auto found = constants_.find(value);
    return found != constants_.end() ? found->second : constants_[value] = newConstant(value);
  }

  void finish() {
    constexpr size_t kWidestAccess = 16;
    code_->instructions.emplace_back().flow = Flow::Exit;
    for (const auto &[index, label] : branches_) {
      if (!labels_.contains(label))
        throw Error("there is no label ", label);
      code_->instructions[index].offset = labels_[label];
    }
    if (dynamicShared_) {
      code_->sharedBytes = alignUp(code_->sharedBytes, kWidestAccess);
      code_->constants[~*dynamicShared_].fill(code_->sharedBytes);
    }
  }

  Tokens &tokens_;
  std::shared_ptr<Code> code_ = std::make_shared<Code>();
  std::vector<Scope> scopes_ = {{}};
  std::map<std::string_view, uint64_t> addresses_;
  std::map<std::string_view, Declaration> shared_;
  std::map<uint64_t, int> constants_;
  std::optional<int> dynamicShared_;
  std::map<std::string_view, size_t> labels_;
  std::vector<std::pair<size_t, std::string_view>> branches_;
};

/// Skips a function or a section. A kernel that calls the function is refused.
void skipDefinition(Tokens &tokens) {
  for (int depth = 0;;) {
    const std::string_view word = tokens.next();
    depth += static_cast<int>(word == "{") - static_cast<int>(word == "}");
    if (depth == 0 && (word == "}" || word == ";"))
      return;
  }
}

} // namespace

Module::Module(std::string_view text) {
  Tokens tokens(text.substr(0, text.find('\0')));
  ModuleScope scope;
  while (!tokens.peek().empty()) {
    const std::string_view word = tokens.next();
    if (word == ".version" || word == ".target" || word == ".address_size" || word == ".file") {
      tokens.skipLine();
    } else if (word == ".entry") {
      kernels_.push_back(KernelReader(tokens, scope).read());
    } else if (word == ".func" || word == ".section") {
      skipDefinition(tokens);
    } else if (word == ".global" || word == ".const") {
      readVariable(tokens, scope);
    } else if (word == ".shared") {
      const Declaration declared = readDeclaration(tokens);
      scope.shared[declared.name] = declared;
      tokens.expect(";");
    } else if (word != ".visible" && word != ".extern" && word != ".weak") {
      throw Error("the PTX interpreter does not know '", printable(std::string(word)), "' in a module");
    }
  }
}

const Kernel *Module::find(std::string_view name) const {
  const auto found = std::ranges::find(kernels_, name, &Kernel::name);
  return found == kernels_.end() ? nullptr : &*found;
}

} // namespace fsdpc::ptx
