-- ARGV[6] names an operation, and the rest are its arguments. The reply is the operation's result, the
-- webhooks that it caused, the milliseconds until a sweep is due (or -1), and the leaves that it put there.
local operations = {}
local unfinished = false -- Whether a sweep has left work for the next.

-- A node's hash of entries is made by `attach` and removed by `reap`. If it is missing, the node has been
-- given up for dead or Redis has lost its data; either way the node must register again.
local function check_attached()
  if call('HEXISTS', app .. 'node:' .. node, '') == 0 then error('STALE this node is not known here') end
end

function operations.attach()
  call('HSET', app .. 'node:' .. node, '', 0)
end

-- Further arguments: each entry, its count and its info. While `restoring` lost data, no webhook is due.
function operations.register(restoring)
  check_attached()
  quiet = restoring == '1'
  for at = 8, #ARGV, 3 do hold(node, ARGV[at], tonumber(ARGV[at + 1]), ARGV[at + 2]) end
end

function operations.recount(channel, restoring)
  hooking = hooking and restoring == '0'
  send_count(channel, '')
end

-- Entries that ended around a loss of data, and so never got their leave webhooks.
function operations.forgotten()
  if hooking then leave_delay = leave_delay + SETTLE_MS end -- Other nodes may yet restore them.
  for at = 7, #ARGV do
    local kind, channel = split(ARGV[at])
    local held = kind == 'm' and call('HEXISTS', app .. 'holders', ARGV[at]) or call('HEXISTS', app .. 'channels', channel)
    if held == 0 then vanish(ARGV[at]) end
  end
end

-- An empty result refuses a member for whom there is no room.
function operations.join(channel, sockets, user, info, max_members, cache_kind, count, age, history_size, rewind_age)
  check_attached()
  local members = app .. 'members:' .. channel
  if user ~= '' and call('HEXISTS', members, user) == 0 and call('HLEN', members) >= tonumber(max_members) then
    return {}
  end
  hold(node, 'o' .. channel, tonumber(sockets))
  if user ~= '' then hold(node, 'm' .. channel .. '\n' .. user, 1, info) end
  local last = cache_kind ~= '' and cached_for_joiner(channel, cache_kind == 'names') or {{}, 0}
  local missed = cache_kind ~= '' and not last[1][1] and hooking and first_in(app .. 'miss:' .. channel, 1000)
  local history = count ~= '0' and window(channel, tonumber(count), tonumber(age)) or {}
  local young = history[1] and rewind_age ~= '0' and window(channel, tonumber(count), math.min(age, rewind_age))[2] or 0
  if count ~= '0' then
    call('ZREM', app .. 'history:idle', channel)
    forget_heads(tonumber(history_size), 3)
  end
  return {history, call('HGET', members, user) or '', send_count(channel, node) or -1, last, missed and 1 or 0, young}
end

function operations.update_member(channel, user, info)
  if call('HEXISTS', app .. 'members:' .. channel, user) == 0 then return 0 end
  call('HSET', app .. 'members:' .. channel, user, info)
  tell(channel, {'updated/1', user, info})
  return 1
end

-- Arguments: each entry that has fallen, and its new count.
function operations.release()
  check_attached()
  for at = 7, #ARGV, 2 do release(node, ARGV[at], tonumber(ARGV[at + 1])) end
end

local function online_from(first)
  local online = {}
  for at = first, #ARGV do
    if call('HEXISTS', app .. 'users', ARGV[at]) == 1 then table.insert(online, ARGV[at]) end
  end
  return online
end

-- Further arguments: a watchlist. Returns those on it who are online, as `online` does.
function operations.sign_in(user)
  check_attached()
  hold(node, 'u' .. user, 1)
  return online_from(8)
end

function operations.online()
  return online_from(7)
end

-- A node that is with its holder hears nothing, and asks for `terminated` when it is back.
function operations.terminate(user)
  local key = app .. 'terminated'
  if #user <= 512 and type(redis.pcall('ZADD', key, now, user)) == 'number' then -- A full Redis must still tell.
    call('ZREMRANGEBYRANK', key, 0, -10001)
    call('PEXPIRE', key, 600000)
  end
  tell('', {'terminate/1', user})
end

function operations.terminated(since)
  return call('ZRANGEBYSCORE', app .. 'terminated', since, '+inf')
end

-- Removes some of a dead node's entries. Returns how many are left.
function operations.reap(dead, quietly, moved)
  quiet = quietly == '1'
  counting = counting and moved ~= '1' -- The caller has registered the same sockets under its new name.
  local key = app .. 'node:' .. dead
  call('HDEL', key, '')
  call('HDEL', app .. 'figures', dead)
  for _, entry in ipairs(call('HRANDFIELD', key, 500)) do release(dead, entry, 0) end
  return call('HLEN', key)
end

-- Returns the time up to which leaves have been reported.
function operations.sweep(history_size, cache_ttl)
  check_attached()
  take_due()
  unfinished = set_back(app .. 'due', now + math.max(leave_delay, 0) + SETTLE_MS)
  unfinished = set_cache_back(tonumber(cache_ttl)) or unfinished
  unfinished = drop_future_events(20) or unfinished
  unfinished = trim_history(tonumber(history_size), EXACT_STEPS + 30) or unfinished
  unfinished = forget_heads(tonumber(history_size), 200) or unfinished
  return math.min(now, (call('ZRANGE', app .. 'due', 0, 0, 'WITHSCORES')[2] or now + 1) - 1)
end

function operations.report(figures)
  check_attached()
  call('HSET', app .. 'figures', node, figures)
end

function operations.distinct()
  return {
    call('HLEN', app .. 'users'), call('HLEN', app .. 'channels'), call('HLEN', app .. 'holders'),
    tonumber(call('HGET', app .. 'totals', 'presence_channels') or 0), tonumber(call('HGET', app .. 'history', '') or 0),
  }
end

function operations.figures()
  return {call('HGETALL', app .. 'figures'), operations.distinct()}
end

local function occupancy(channel, sockets)
  return {channel, tonumber(sockets or 0), is_presence(channel) and call('HLEN', app .. 'members:' .. channel) or 0}
end

function operations.occupancy()
  local found = {}
  for at = 7, #ARGV do table.insert(found, occupancy(ARGV[at], call('HGET', app .. 'channels', ARGV[at]))) end
  return found
end

function operations.occupied(prefix, cursor)
  local page, found = call('HSCAN', app .. 'channels', cursor, 'COUNT', 400), {}
  for at = 1, #page[2], 2 do
    if string.sub(page[2][at], 1, #prefix) == prefix then table.insert(found, occupancy(page[2][at], page[2][at + 1])) end
  end
  return {page[1], found}
end

function operations.member_ids(channel)
  return call('HKEYS', app .. 'members:' .. channel)
end

-- Further arguments: user ids. One who has gone gets an empty string.
function operations.member_infos(channel)
  local infos = {}
  for at = 8, #ARGV do table.insert(infos, call('HGET', app .. 'members:' .. channel, ARGV[at]) or '') end
  return infos
end

operations.cached = cached

function operations.read(channel, after, limit, count, age, history_size)
  local state, events, size, from = window(channel, tonumber(count), tonumber(age)), {}, 0, '(' .. after
  local head = app .. 'head:' .. channel
  local has_deleted = call('HLEN', head) > 3
  while #events < tonumber(limit) and size < 65536 do
    -- Few at first, since they may be large.
    local some = call('XRANGE', app .. 'events:' .. channel, from, '+', 'COUNT', math.min(limit - #events, #events + 1))
    if not some[1] then break end
    for _, each in ipairs(some) do
      if size >= 65536 then break end
      local seq = string.match(each[1], '%d+')
      local kept = not has_deleted or call('HEXISTS', head, 'deleted:' .. seq) == 0
      table.insert(events, {tonumber(seq), tonumber(each[2][2]), kept and each[2][6] or '', kept and each[2][8] or ''})
      size, from = size + #each[2][8], '(' .. each[1]
    end
  end
  forget_heads(tonumber(history_size), 3)
  return {state, events}
end

function operations.delete_event(channel, seq)
  local head, event = app .. 'head:' .. channel, call('XRANGE', app .. 'events:' .. channel, seq, seq)[1]
  if not event or call('EXISTS', head) == 0 then return end
  call('HSET', head, 'deleted:' .. seq, '')
  for _, field in ipairs({channel, named_field(channel, event[2][8])}) do
    if call('HGET', app .. 'cache', field) == event[2][8] then uncache(field) end
  end
end

function operations.delete_history(channel)
  local key = app .. 'head:' .. channel
  local head, left = call('HMGET', key, 'epoch', 'seq', 'era'), call('PTTL', key)
  drop_events(channel)
  if left > 0 then -- Without its marks.
    call('UNLINK', key)
    call('HSET', key, 'epoch', head[1], 'seq', head[2], 'era', head[3])
    call('PEXPIRE', key, left)
    note_if_idle(channel)
  end
  uncache(channel)
  for _, field in ipairs(call('ZRANGE', app .. 'cache:names:' .. channel, 0, -1)) do uncache(field) end
end

local result = operations[ARGV[6]](unpack(ARGV, 7, math.min(#ARGV, 16)))
local next_due = unfinished and now or call('ZRANGE', app .. 'due', 0, 0, 'WITHSCORES')[2]
return {result or 0, hooks, next_due and math.max(0, next_due - now) or -1, delayed}
