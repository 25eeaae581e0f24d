-- ARGV[3..]: idempotency key, and the app's sizes for history, cache and keys; then for each event: channel,
-- name, sender, payload, history count, history age, cache time, whether it is cached by name.
-- Returns 0 if the key has been seen or else 1, how many keys and cached events had to give way, and for each
-- numbered event its index, epoch and number.
local KEY_OVERHEAD, KEY_SECONDS = 220, 300
local digest, history_size, cache_size, keys_size = ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])

-- `keys` lists the app's idempotency keys, oldest first. The time tells a key from a later use of it.
local function list_key()
  local list, evicted = app .. 'keys', 0
  local length = call('RPUSH', list, digest .. ' ' .. now)
  call('EXPIRE', list, KEY_SECONDS)
  for _ = 1, math.min(3, length - 1) do
    local oldest, at = string.match(call('LINDEX', list, 0), '(.*) (.*)')
    if call('GET', app .. 'key:' .. oldest) == at then
      if length * KEY_OVERHEAD <= keys_size then break end
      evicted = evicted + call('DEL', app .. 'key:' .. oldest)
    end
    call('LPOP', list)
    length = length - 1
  end
  return evicted
end

local keys_evicted, cache_evicted, added, positions = 0, 0, 0, {}
if digest ~= '' then
  if not call('SET', app .. 'key:' .. digest, tostring(now), 'NX', 'EX', KEY_SECONDS) then return {0, 0, 0, {}} end
  keys_evicted = list_key()
end
for at = 7, #ARGV, 8 do
  local channel, name, sender, payload, count, age, ttl, by_name = unpack(ARGV, at, at + 7)
  if ttl ~= '0' then cache_evicted = cache_evicted + cache(channel, payload, tonumber(ttl), cache_size) end
  if ttl ~= '0' and by_name == '1' then cache_evicted = cache_evicted + cache_by_name(channel, payload, tonumber(ttl), cache_size) end
  if count ~= '0' then
    local size, epoch, seq = append(channel, sender, payload, tonumber(count), tonumber(age))
    added = added + size
    table.insert(positions, {(at - 7) / 8, epoch, seq})
  else
    -- If it once had history, an event without a number must not look like no event at all.
    call('DEL', app .. 'head:' .. channel)
    tell(channel, {'event/1', name, sender, payload})
  end
end
if added > 0 then
  -- Enough to free more than was added, and so in proportion to the request.
  local steps = EXACT_STEPS + 2 + added / 2048
  trim_history(history_size, steps)
  forget_heads(history_size, steps)
end
return {1, keys_evicted, cache_evicted, positions}
